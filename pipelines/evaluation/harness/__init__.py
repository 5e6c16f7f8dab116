"""lm-evaluation-harness as a step. Only what runs it imports `lm_eval`, an optional extra."""
