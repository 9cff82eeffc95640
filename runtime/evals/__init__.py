"""Trying models on your own work: `compare` on one point of a session, `evaluate` on many tasks.

trial            what a run is given, and what comes of it
preflight        all that can be refused before anything is paid for
worker           one run: a working tree, a session, a check
isolation        keeping the real project, and so the answer, out of its sight
protected_tests  keeping a check's tests as they were
processes        a run in a process of its own, which cleans up if its parent dies
comparison       forks of one point, side by side
tasks            the task file
inputs           a task's files, from a folder or a commit
planner          a task as one trial for each model
budget           a few runs at a time, within one cost limit
evaluation       every task on every model, each done once
scores           success rates, and their intervals
ray_cluster      the same runs on Ray
"""
