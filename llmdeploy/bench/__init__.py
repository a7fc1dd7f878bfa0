"""`llmdeploy bench`: times what `apply` would run."""
