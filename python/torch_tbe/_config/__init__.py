"""What users ask for, checked once and then frozen: tables, options and enums."""
