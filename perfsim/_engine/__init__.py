"""Playing recordings on a simpy model of a chip. It knows no kernel and no chip by name; time is in cycles."""
