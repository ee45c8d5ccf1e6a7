"""From a call's rows to groups, and the open batch in which the groups of all calls are decoded."""
