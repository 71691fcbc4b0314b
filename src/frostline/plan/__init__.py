"""Selectors, roles, rules, schedules, and the one decision made from them."""
