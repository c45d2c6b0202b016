"""--trt-html: one page with inline styles and drawings, and no script."""
