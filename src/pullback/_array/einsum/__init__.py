"""Einstein summation: from an equation to a plan, and from the plan to primitives."""
