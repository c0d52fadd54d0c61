"""`make bench`: offlinekit against the usual ways, as whole processes. See docs/performance.md."""
