"""Users' data -> checked datasets."""
