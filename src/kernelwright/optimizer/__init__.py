"""The planner, and what is made from a Plan: the module, the export and the report."""
