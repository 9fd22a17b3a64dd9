//! A map from stacks or inlets to their state, as quick as an index.

use std::marker::PhantomData;

use usnet_matcher::StackId;

/// A key that stands for a small number.
pub(super) trait Id {
    fn index(self) -> usize;
}

impl Id for StackId {
    #[inline]
    fn index(self) -> usize {
        self.0.into()
    }
}

pub(super) struct ById<K, T>(Vec<Option<Box<T>>>, PhantomData<K>);

impl<K: Id, T> ById<K, T> {
    pub(super) fn new() -> Self {
        Self(Vec::new(), PhantomData)
    }

    pub(super) fn insert(&mut self, id: K, value: T) {
        let index = id.index();
        if self.0.len() <= index {
            self.0.resize_with(index + 1, || None);
        }
        self.0[index] = Some(Box::new(value));
    }

    pub(super) fn remove(&mut self, id: K) -> Option<T> {
        self.0.get_mut(id.index())?.take().map(|value| *value)
    }

    #[inline]
    pub(super) fn get_mut(&mut self, id: K) -> Option<&mut T> {
        self.0.get_mut(id.index())?.as_deref_mut()
    }

    pub(super) fn get(&self, id: K) -> Option<&T> {
        self.0.get(id.index())?.as_deref()
    }
}

impl<T> ById<StackId, T> {
    pub(super) fn iter(&self) -> impl Iterator<Item = (StackId, &T)> {
        (0..=u16::MAX)
            .zip(&self.0)
            .filter_map(|(id, value)| Some((StackId(id), value.as_deref()?)))
    }
}
