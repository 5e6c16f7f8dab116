"""What a run shows of itself: intervals, comparisons, and pages for the dashboard."""
