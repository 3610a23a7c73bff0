from llm.cache.pages import PagePool


def test_pages_go_out_empty_first_then_untouched_then_expendable_then_oldest():
    pool = PagePool(5)
    old, new, expendable, unpublished = (pool.allocate(1) for _ in range(4))
    for key, entry in enumerate([old, new, expendable]):
        pool.publish(entry, key)
    pool.mark_expendable(expendable)
    for entry in (old, new, expendable, unpublished):
        pool.release(entry)
    assert [pool.allocate(1).pages for _ in range(4)] == [[3], [4], [2], [0]]
    assert [pool.find(key) for key in range(3)] == [None, new, None]
    assert pool.available == 1
    assert pool.retain(1) is new
    assert pool.available == 0


def test_a_large_entry_takes_the_pages_of_several_small_ones_and_back():
    pool = PagePool(4)
    for key in range(4):
        pool.publish(entry := pool.allocate(1), key)
        pool.release(entry)
    pool.publish(large := pool.allocate(3), "state")
    assert sorted(large.pages) == [0, 1, 2]
    pool.release(large)
    assert {pool.allocate(1).pages[0] for _ in range(4)} == {0, 1, 2, 3}
