"""Measurements of episodes with tools, and of sampling ahead. docs/agents.md and docs/engines.md have the figures."""
