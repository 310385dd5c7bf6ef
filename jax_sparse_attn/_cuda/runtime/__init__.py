"""What every launcher uses: the installed cubins, launch programs and the workspace."""
