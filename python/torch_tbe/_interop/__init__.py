"""What other code brings: FBGEMM's arguments and dicts, torch's modules and wrappers, batches."""
