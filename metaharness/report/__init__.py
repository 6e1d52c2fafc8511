"""Reads finished and running work back, for people: from run folders or from git."""
