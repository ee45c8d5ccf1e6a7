"""One launcher, and a YAML file for each task."""
