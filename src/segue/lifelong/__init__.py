"""Methods against forgetting, across the stages of a run or the tasks of a client."""
