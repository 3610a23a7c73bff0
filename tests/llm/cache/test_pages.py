from llm.cache.pages import PagePool


def test_pages_go_out_empty_first_then_untouched_then_expendable_then_oldest():
    pool = PagePool(9)
    pool.allocate(4)
    old, new, expendable, unpublished = (pool.allocate(1) for _ in range(4))
    for key, entry in enumerate([old, new, expendable]):
        pool.publish(entry, key)
    pool.mark_expendable(expendable)
    for entry in (old, new, expendable, unpublished):
        pool.release(entry)
    assert [pool.allocate(1).pages for _ in range(4)] == [[7], [8], [6], [4]]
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


def test_expendable_entries_are_reused_before_they_make_much_memory_resident():
    pool, touched = PagePool(800), set()
    for key in range(500):
        entry = pool.publish(pool.allocate(5), key)
        touched.update(entry.pages)
        pool.mark_expendable(entry)
        pool.release(entry)
    assert len(touched) == 800 // 8 + 5


def test_computing_cached_content_again_holds_the_cached_entry_and_frees_the_copy():
    pool = PagePool(2)
    pool.release(first := pool.publish(pool.allocate(1), "key"))
    assert pool.publish(pool.allocate(1), "key") is first
    pool.allocate(1)
    assert (pool.available, pool.find("key")) == (0, first)
