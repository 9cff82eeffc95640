"""Decides whether a call may run. docs/permissions.md is the manual.

modes      chooses a session's access, and describes it to the model
rules      parses and matches allow, ask and deny rules
judge      gives a verdict on a call, without logging or asking anything
gate       acts on a verdict: asks the user, and logs the decision
questions  defines what an interface asks the user, and the answers
programs   describes what well-known programs do to files
data_loss  recognises commands that a rollback could not undo
"""
