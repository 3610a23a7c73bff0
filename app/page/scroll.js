// Keeps a growing pane at its end, for as long as the reader leaves it there.

/** Returns a function that goes back to the end. */
export function followEnd(pane, content) {
  let isFollowing = true;
  let lastTop = 0;
  const follow = () => {
    if (!isFollowing) return;
    pane.scrollTop = pane.scrollHeight;
    lastTop = pane.scrollTop;
  };
  pane.addEventListener("scroll", () => {
    const gap = pane.scrollHeight - pane.clientHeight - pane.scrollTop;
    // The end moves while text streams in, so on the way down, near is enough.
    if (pane.scrollTop < lastTop) isFollowing &&= gap < 2;
    else if (pane.scrollTop > lastTop) isFollowing ||= gap < 60;
    lastTop = pane.scrollTop;
  });
  // Whoever unfolds something wants to read it from its start.
  pane.addEventListener("click", ({ target }) => {
    if (target.matches("details:not([open]) > summary")) isFollowing = false;
  });
  // Whoever edits a message wants to see it.
  pane.addEventListener("focusin", ({ target }) => {
    if (target.matches("textarea")) isFollowing = false;
  });
  const observer = new ResizeObserver(follow);
  observer.observe(pane);
  observer.observe(content);
  return () => {
    isFollowing = true;
    follow();
  };
}
