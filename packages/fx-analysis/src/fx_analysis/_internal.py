"""What the umbrella may use of this package, beyond its public names."""

from fx_analysis._load import first_line, quiet
from fx_analysis._schemas import bind
from fx_analysis._shapes import Shapes, Sizes, bind_sizes, size_at

__all__ = ["Shapes", "Sizes", "bind", "bind_sizes", "first_line", "quiet", "size_at"]
