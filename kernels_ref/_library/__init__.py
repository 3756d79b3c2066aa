"""What one core does for one work item. A few bodies serve every kernel."""
