"""Temporary copies of a project, in which commands cannot change the original."""
