"""Selectors, roles, rules and schedules, and the planner that turns them into each step's plan."""
