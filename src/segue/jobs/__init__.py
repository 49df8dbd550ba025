"""The tasks, models and datasets of each field. They import only Segue's public interface."""
