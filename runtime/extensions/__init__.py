"""What users and projects bring with them. The manual: docs/instructions.md, hooks.md, trust.md.

files           hand-written files, read once, with errors that name the line
trust           which settings of a folder the user has trusted
setup           all of this for one folder, and the question of trust
layers          the settings in force, from the user's files and the project's
claude_rules    Claude Code's permission rules as ours; patterns finds the paths that they hide
library         which files may be read into the model's context
briefing        what the model is told: instructions, checks, and skills with their front_matter
hook_settings   hooks as they are configured
hooks           when they run, and what follows; tool_names is how they see a call
hook_runner     one run in the log: the hook_process, and what its hook_answers mean
"""
