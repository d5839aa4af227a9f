def variety(response):
    return len(set(response)) / 6
