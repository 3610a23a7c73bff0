"""The measurements behind docs/performance.md. Run each as a module, on a quiet machine."""
