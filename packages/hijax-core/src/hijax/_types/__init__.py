"""`HiType`, and the types that `@hitype` derives."""
