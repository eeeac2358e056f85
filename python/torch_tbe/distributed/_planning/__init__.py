"""Which rank holds what: groups of tables, placements, plans and the planner."""
