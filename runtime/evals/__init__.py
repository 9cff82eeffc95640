"""Compare models on one prompt (`comparison`), or evaluate them on many tasks (`evaluation`).

Both check their inputs with `preflight`, describe each run as a `Trial`, and run it with `worker`.
"""
