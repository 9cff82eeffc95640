"""Everything that touches the user's project: commands, patches, checkpoints and copies."""
