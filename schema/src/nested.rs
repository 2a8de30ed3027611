//! Walks the fields within fields.

use std::sync::Arc;

use arrow::datatypes::{DataType, Field, FieldRef, Fields, Schema};

use crate::is_blob;

/// The members of a struct, the item of a list, or the entries of a map. A blob counts as one value.
pub fn children(field: &Field) -> &[FieldRef] {
    use DataType::*;
    match field.data_type() {
        Struct(members) if !is_blob(field) => members,
        List(item) | LargeList(item) | FixedSizeList(item, _) | Map(item, _) => {
            std::slice::from_ref(item)
        }
        _ => &[],
    }
}

/// The field, with each of its [`children`] changed.
pub fn map_children(field: &Field, mut change: impl FnMut(&Field) -> Field) -> Field {
    use DataType::*;
    let mut changed = |child: &FieldRef| Arc::new(change(child));
    let data_type = match field.data_type() {
        Struct(members) if !is_blob(field) => Struct(members.iter().map(changed).collect()),
        List(item) => List(changed(item)),
        LargeList(item) => LargeList(changed(item)),
        FixedSizeList(item, length) => FixedSizeList(changed(item), *length),
        Map(entries, is_sorted) => Map(changed(entries), *is_sorted),
        other => other.clone(),
    };
    field.clone().with_data_type(data_type)
}

/// Whether the field, or one within it, passes the test.
pub fn contains(field: &Field, test: fn(&Field) -> bool) -> bool {
    test(field) || children(field).iter().any(|child| contains(child, test))
}

/// The columns, and the members of all structs within them.
pub fn count_fields(columns: &[FieldRef]) -> usize {
    fn members(field: &FieldRef) -> usize {
        match field.data_type() {
            DataType::Struct(_) => count_fields(children(field)),
            _ => children(field).iter().map(members).sum(),
        }
    }
    columns.len() + columns.iter().map(members).sum::<usize>()
}

/// The item of a list, or the value of a map.
pub(crate) fn element(field: &Field) -> Option<&FieldRef> {
    match field.data_type() {
        DataType::Struct(_) => None,
        DataType::Map(entries, _) => children(entries).get(1),
        _ => children(field).first(),
    }
}

/// The field, with this in place of its [`element`].
pub(crate) fn with_element(field: &Field, element: Field) -> Field {
    match field.data_type() {
        DataType::Map(..) => map_children(field, |entries| {
            let key = children(entries).iter().take(1).cloned();
            let parts: Fields = key.chain([element.clone().into()]).collect();
            entries.clone().with_data_type(DataType::Struct(parts))
        }),
        _ => map_children(field, |_| element.clone()),
    }
}

/// A column's name, and then those of the struct members that lead to a field. Lists and maps on the way
/// have no part in it.
#[derive(Clone, Debug, PartialEq)]
pub struct FieldPath(pub Vec<String>);

impl FieldPath {
    /// Finds the field that `dotted` names, such as `address.city`. A member's own name may hold dots.
    pub fn find<'a>(columns: &'a Schema, dotted: &str) -> Option<(Self, &'a Field)> {
        let (names, field) = find_among(columns.fields(), dotted)?;
        Some((Self(names), field))
    }

    /// The columns and all members of structs within them, each with its path.
    pub fn all(columns: &Schema) -> Vec<(Self, &Field)> {
        let mut found = Vec::new();
        collect(columns.fields(), &[], &mut found);
        found
    }

    pub fn dotted(&self) -> String {
        self.0.join(".")
    }

    pub fn column(&self) -> &str {
        self.0.first().map_or("", String::as_str)
    }

    pub fn is_nested(&self) -> bool {
        self.0.len() > 1
    }

    /// The columns, with the field at this path changed, or removed for `None`.
    pub fn change(&self, columns: &Schema, change: impl Fn(&Field) -> Option<Field>) -> Schema {
        Schema::new(change_among(columns.fields(), &self.0, &change))
    }
}

fn collect<'a>(
    members: &'a [FieldRef],
    parents: &[String],
    found: &mut Vec<(FieldPath, &'a Field)>,
) {
    for member in members {
        let path = [parents, std::slice::from_ref(member.name())].concat();
        found.push((FieldPath(path.clone()), member));
        collect(members_of(member), &path, found);
    }
}

/// The members of a struct, or of the structs in a list or a map.
fn members_of(field: &Field) -> &[FieldRef] {
    element(field).map_or(children(field), |inner| members_of(inner))
}

fn find_among<'a>(members: &'a [FieldRef], dotted: &str) -> Option<(Vec<String>, &'a Field)> {
    members.iter().find_map(|member| {
        let rest = dotted.strip_prefix(member.name().as_str())?;
        let (mut names, field) = match rest {
            "" => (Vec::new(), member.as_ref()),
            _ => find_among(members_of(member), rest.strip_prefix('.')?)?,
        };
        names.insert(0, member.name().clone());
        Some((names, field))
    })
}

type Change<'a> = &'a dyn Fn(&Field) -> Option<Field>;

fn change_among(members: &[FieldRef], path: &[String], change: Change<'_>) -> Fields {
    let at_path = |member: &FieldRef| match path {
        [name] if name == member.name() => change(member).map(Arc::new),
        [name, rest @ ..] if name == member.name() => {
            Some(change_within(member, rest, change).into())
        }
        _ => Some(member.clone()),
    };
    members.iter().filter_map(at_path).collect()
}

fn change_within(field: &Field, path: &[String], change: Change<'_>) -> Field {
    match (element(field), field.data_type()) {
        (Some(inner), _) => with_element(field, change_within(inner, path, change)),
        (None, DataType::Struct(members)) => {
            let members = change_among(members, path, change);
            field.clone().with_data_type(DataType::Struct(members))
        }
        _ => field.clone(),
    }
}
