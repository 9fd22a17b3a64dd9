//! A map from stacks to their state, as quick as an index.

use usnet_matcher::StackId;

pub(super) struct ByStack<T>(Vec<Option<Box<T>>>);

impl<T> ByStack<T> {
    pub(super) fn new() -> Self {
        Self(Vec::new())
    }

    pub(super) fn insert(&mut self, id: StackId, value: T) {
        let index = usize::from(id.0);
        if self.0.len() <= index {
            self.0.resize_with(index + 1, || None);
        }
        self.0[index] = Some(Box::new(value));
    }

    pub(super) fn remove(&mut self, id: StackId) -> Option<T> {
        self.0
            .get_mut(usize::from(id.0))?
            .take()
            .map(|value| *value)
    }

    #[inline]
    pub(super) fn get_mut(&mut self, id: StackId) -> Option<&mut T> {
        self.0.get_mut(usize::from(id.0))?.as_deref_mut()
    }

    pub(super) fn get(&self, id: StackId) -> Option<&T> {
        self.0.get(usize::from(id.0))?.as_deref()
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (StackId, &T)> {
        (0..=u16::MAX)
            .zip(&self.0)
            .filter_map(|(id, value)| Some((StackId(id), value.as_deref()?)))
    }
}
