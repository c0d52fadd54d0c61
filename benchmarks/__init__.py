"""`make bench`: offlinekit against the usual ways, as whole processes. See docs/performance.md."""

import os

# Idle BLAS threads spin, which would count as CPU time. The command line has one thread too.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
