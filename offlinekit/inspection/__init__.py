"""Ways to look at data: info, stats, check, diff and report."""
