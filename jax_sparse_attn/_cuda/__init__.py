"""At lowering: choose kernel variants, size the workspace and describe the launches."""
