"""From sockets to replies: kernel-stamped reads, then HTTP and event framing with no I/O."""
