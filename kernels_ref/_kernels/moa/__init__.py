"""The Mathematics of Arrays side of `moa-decode`: its operators, its normal form, its cache and its C kernel."""
