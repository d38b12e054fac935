"""`Transition.at`: a transition carried to other controls, under any transformation."""
