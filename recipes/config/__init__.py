"""A recipe's file and the command line, read into the arguments of a run."""
