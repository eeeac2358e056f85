"""What a rank holds: a ``TableSet`` for each group of tables, its steps, and its moves."""
