"""Where rows lie: in flat buffers, behind a cache, or in a store. See ``protocol.Storage``."""
