"""Run by each Python that the tests start. Rarer collections take a sixth off importing torch and its compiler."""

import gc

gc.set_threshold(100_000)
