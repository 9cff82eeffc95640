"""Who may allow what. docs/permissions.md is the manual.

modes      a session's access, from flags, its log and the settings, and what the model is told
rules      allow, ask and deny rules, and how they match
judge      what a call needs before it may run: a verdict, with nothing logged or asked
gate       acts on a verdict: asks the user, and logs the decision
questions  what an interface is asked, and what it answers
programs   what well-known programs do to files
data_loss  which of that a rollback could not undo
grants     the allow rules that approvals left behind
"""
