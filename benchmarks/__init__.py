"""Speed measurements. Each compares its arms side by side in one run."""
