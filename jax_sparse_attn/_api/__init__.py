"""A file for each public function or class. They check arguments, and reduce them to one form."""
