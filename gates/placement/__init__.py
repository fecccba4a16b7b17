"""The placement gate: floors are true, and the plan is what a run really takes."""
