"""What users and projects bring with them: instructions, skills, hooks, rules and settings."""
