"""Demonstrations and preference pairs."""
