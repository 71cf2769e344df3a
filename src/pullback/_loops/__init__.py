"""The loop IR: lowering, fusion, schedules, the cost model and memory planning."""
