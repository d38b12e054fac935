"""From one start to one state: the Newton step, the error estimate, and the ends of a domain."""
