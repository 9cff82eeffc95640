"""All that touches the user's project: confinement, processes, patches, checkpoints."""
