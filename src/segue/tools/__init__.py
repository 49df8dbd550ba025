"""What the commands other than `train` do, with one module or folder for each."""
